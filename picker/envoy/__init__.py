"""The Envoy that we run in front of the picker: its config, its Lua scripts and its process.

`config.py` renders the config from `routes.py`, `clusters.py` and the scripts in `lua/`. The
service uses `ManagedEnvoy`. What the picker tells this Envoy is in `extproc/own_envoy.py`.
"""

from picker.envoy.config import render_envoy_config
from picker.envoy.folder import EnvoyFolder, takers
from picker.envoy.managed import ManagedEnvoy
from picker.envoy.process import find_envoy
from picker.envoy.routes import check_api_keys
from picker.envoy.settings import EnvoySettings
from picker.envoy.shapes import Config, address, assignment, extension, typed
