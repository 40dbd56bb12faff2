"""The keys file, as people save and type it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from picker.envoy.api_keys import Client, read_api_keys
from picker.errors import InputError

CLEAN = "# clients\nsk-a#1= tenant=acme objective=batch\nsk-b\n"
CLIENTS = {"sk-a#1=": Client("acme", "batch"), "sk-b": Client()}


def read(folder, content):
    (folder / "keys").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_api_keys(folder / "keys")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        'sk-a#1=\tObjective = batch\tTENANT: "acme"  # the first\n  "sk-b"',
        '"sk-a#1=","tenant=acme","objective=batch"\nsk-b;;\nsk-b\n,,\n',
    ],
)
def test_every_spelling_gives_the_same_clients(tmp_path, content):
    assert read(tmp_path, content) == CLIENTS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("secret acme", "only tenant=NAME"),
        ("secret tenant=", "only tenant=NAME"),
        ("secret tenant=a tenant=b", "once each"),
        ("tenant=secret", "must start with a key"),
        ("API_KEYS:", "if it is a title"),
        ("Production", "if it is a title"),
        ("research:", "if it is a title"),
        ("API_KEY=secret", "must start with a key"),
        ("---", "if it is a title"),
        ("sk-b tenant=secret", "an earlier line has this key"),
        ("secrét", "must be ASCII"),
    ],
)
def test_a_bad_line_is_named_and_not_quoted(tmp_path, line, cause):
    with pytest.raises(InputError, match=f"line 4: .*{cause}") as error:
        read(tmp_path, CLEAN + line)
    assert "secr" not in str(error.value).partition("line 4")[2]


@given(st.binary() | st.text("ab=# \n\t\"',tenant"))
def test_any_content_gives_keys_that_fit_a_header_or_an_input_error(tmp_path_factory, content):
    try:
        keys = read(tmp_path_factory.getbasetemp(), content)
    except InputError:
        return
    assert all(key.isascii() and key.isprintable() and " " not in key for key in keys)
