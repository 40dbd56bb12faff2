import logging
from typing import TYPE_CHECKING, Any

import click
import msgspec

from picker.cli.help import Command
from picker.cli.output import json_option
from picker.cli.settings import SECTIONS, read_settings, settings_options
from picker.files import read_api_key
from picker.server import Settings
from picker.sockets import raise_open_file_limit

if TYPE_CHECKING:
    from picker.doctor import Diagnosis

_USED = ("endpoint", "pool_", "kubeconfig", "pod_", "kv_events_", "tokenizer")


@click.command(
    cls=Command,
    example="picker doctor --endpoints 10.0.0.4:8000,10.0.0.5:8000",
    sections=SECTIONS,
)
@settings_options
@click.option(
    "--timeout",
    type=click.IntRange(1, 3600),
    default=20,
    show_default=True,
    metavar="SECONDS",
    help="Time allowed for each step: finding the pods, loading the tokenizer, testing a pod.",
)
@json_option
def doctor(timeout: int, as_json: bool, **options: Any) -> int:
    """Check that each pod gives what cache routing needs, and prove one hit.

    Each pod is sent three short requests for one token. Exits 1 if there is a problem. The other
    flags of `picker serve` are taken and ignored, so its command line or config can be reused.
    """
    logging.basicConfig(format="%(message)s", level=logging.ERROR)
    # Findings cover the other warnings, but not why a pool or a tokenizer cannot be had.
    for name in ("picker.discovery.kubernetes", "picker.prompts.tokenizers.loader"):
        logging.getLogger(name).setLevel(logging.WARNING)
    settings = read_settings(options)

    import uvloop

    from picker.cli.doctor_output import print_diagnosis

    diagnosis = uvloop.run(_examine(settings, timeout))
    if as_json:
        click.echo(msgspec.json.encode(diagnosis))
    else:
        print_diagnosis(diagnosis)
    return 0 if diagnosis.ok else 1


for _option in doctor.params:
    if isinstance(_option, click.Option) and _option.name in Settings.__struct_fields__:
        _option.hidden = not _option.name.startswith(_USED)


async def _examine(settings: Settings, timeout_s: float) -> "Diagnosis":
    from picker.doctor import Examination
    from picker.server import Membership, pod_session

    raise_open_file_limit()
    membership = Membership(settings, needs_every_name=True)
    key_file = settings.pod_api_key_file
    async with pod_session(settings) as session:
        examination = Examination(
            session,
            timeout_s=timeout_s,
            api_key=read_api_key(key_file) if key_file else None,
            tokenizer=settings.tokenizer,
            kv_events_port=settings.kv_events_port,
            kv_events_replay_port=settings.kv_events_replay_port,
            kv_events_bind=settings.kv_events_bind,
        )
        try:
            return await examination.run(membership.start)
        finally:
            await membership.close()
