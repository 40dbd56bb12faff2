"""An import-linter contract: from outside a package, only its `__init__.py` may be imported."""

from importlinter import Contract, ContractCheck, output


class FrontDoors(Contract):
    def check(self, graph, verbose):
        packages = {module.rpartition(".")[0] for module in graph.modules}
        intrusions = [
            (importer, imported)
            for importer in sorted(graph.modules)
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            # A subpackage is a front door of its own, and a top-level module has none before it.
            if imported not in packages
            and "." in (package := imported.rpartition(".")[0])
            and not f"{importer}.".startswith(f"{package}.")
        ]
        return ContractCheck(kept=not intrusions, metadata={"intrusions": intrusions})

    def render_broken_contract(self, check):
        for importer, imported in check.metadata["intrusions"]:
            package = imported.rpartition(".")[0]
            output.print_error(f"{importer} imports {imported}: import it from {package}", False)
