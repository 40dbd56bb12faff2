import pytest

from picker.prompts.offline import read_offline
from picker.prompts.request import decode_request
from tests.prompts.cases import CHAT, encode, says, text

RULES = says("system", "Answer as an art historian would. " * 20)
QUESTION = "Who painted this? "


def image(url, **fields):
    return {"type": "image_url", "image_url": {"url": url}, **fields}


def read(tokenizer, *parts, after=(), **fields):
    return read_offline(
        CHAT, encode(messages=[RULES, says("user", parts), *after], **fields), tokenizer
    )


def test_text_before_the_first_item_has_its_exact_tokens(tokenizers):
    tokenizer = tokenizers["parts.jinja"]
    parsed = read(tokenizer, text(QUESTION), image("u"), text("And when?"))
    plain = read(tokenizer, text(QUESTION), text("Instead"), text("And when?"))
    assert (parsed.source, parsed.fallback, plain.tail) == ("local", None, b"")
    # The last token may join with what follows it.
    assert plain.content.startswith(parsed.content[:-4])
    assert b"And when?"[:6] in parsed.tail
    assert b"painted" not in parsed.tail
    assert 256 <= parsed.prompt_tokens - len(parsed.content) // 4 < 300


def test_items_come_first_in_their_message_when_the_template_takes_strings(smol):
    parsed = read(smol, text(QUESTION), image("u"))
    assert read(smol, text(QUESTION)).content.startswith(parsed.content)
    assert parsed.tail.index(b"painted") > 1000


@pytest.mark.parametrize("size", [4, 2_000_000])
def test_only_the_same_item_gives_the_same_tail(smol, size):
    one, again, other = (read(smol, image(f"data:,{'A' * size}{end}")) for end in "AAB")
    assert one == again
    assert one.content == other.content
    assert one.tail[:32] != other.tail[:32]
    assert one.prompt_tokens == other.prompt_tokens < 1000


def test_a_later_turn_extends_the_tail(smol):
    first = read(smol, image("u"), text(QUESTION))
    later = read(smol, image("u"), text(QUESTION), after=[says("assistant", "Vermeer.")])
    assert later.content == first.content
    assert later.tail.startswith(first.tail)


def test_an_item_with_a_uuid_may_be_left_out(smol):
    bare = {"type": "image_url", "image_url": None, "uuid": "7"}
    assert read(smol, image("u", uuid="7")) == read(smol, bare)


def test_a_token_limit_covers_content_and_tail_together(smol):
    body = encode(messages=[RULES, says("user", [image("u")])])
    request = decode_request("POST", CHAT, None, body)
    whole = smol.read(request)
    for limit in (10, len(whole.content) // 4 + 5):
        cut = smol.read(request, limit)
        assert cut.content + cut.tail == (whole.content + whole.tail)[: 4 * limit]
        assert cut.prompt_tokens > 256


def test_a_truncated_prompt_with_media_goes_by_its_text(smol):
    parsed = read(smol, image("u"), truncate_prompt_tokens=50)
    assert (parsed.source, parsed.fallback) == ("text", "media")
