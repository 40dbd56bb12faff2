"""Whether vLLM gives a template each message's content as a list of parts or as one string."""

from jinja2 import nodes


def loops_over_content(template: nodes.Template) -> bool:
    loops = list(template.find_all(nodes.For))
    lists = _aliases(template, "messages")
    messages = {
        loop.target.name
        for loop in loops
        if _variable(loop.iter) in lists and isinstance(loop.target, nodes.Name)
    }
    if any(_is_content(loop.iter, messages) for loop in loops):
        return True
    in_macros: set[int] = set()
    for macro in template.find_all(nodes.Macro):
        parameters = _content_parameters(template, macro, messages)
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if isinstance(loop.iter, nodes.Name) and loop.iter.name in parameters:
                return True
    return any(
        isinstance(loop.iter, nodes.Name) and loop.iter.name == "content"
        for loop in loops
        if id(loop) not in in_macros
    )


def _aliases(template: nodes.Template, name: str) -> set[str]:
    assignments = [
        (assignment.target.name, _variable(assignment.node))
        for assignment in template.find_all(nodes.Assign)
        if isinstance(assignment.target, nodes.Name)
    ]
    names = {name}
    while more := {target for target, source in assignments if source in names} - names:
        names |= more
    return names


def _content_parameters(
    template: nodes.Template, macro: nodes.Macro, messages: set[str]
) -> set[str]:
    names: set[str] = set()
    for call in template.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and call.node.name == macro.name:
            given = [(p.name, value) for p, value in zip(macro.args, call.args, strict=False)]
            given += [(keyword.key, keyword.value) for keyword in call.kwargs]
            names |= {name for name, value in given if _is_content(value, messages)}
    return names


def _is_content(node: nodes.Node, messages: set[str]) -> bool:
    match _unwrapped(node):
        case nodes.Getattr(node=nodes.Name(name=name), attr="content"):
            return name in messages
        case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value="content")):
            return name in messages
    return False


def _variable(node: nodes.Node) -> str | None:
    inner = _unwrapped(node)
    return inner.name if isinstance(inner, nodes.Name) else None


def _unwrapped(node: nodes.Node | None) -> nodes.Node | None:
    """The expression under any filters, tests and slices."""
    while isinstance(node, nodes.Filter | nodes.Test) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return node
