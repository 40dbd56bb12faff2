"""The Envoy that we run in front of the picker: its config, its Lua scripts and its process.

`config.py` renders the config from `routes.py`, `clusters.py` and the scripts in `lua/`. The
service keeps an `EnvoyFolder` up to date, and under --listen runs an `EnvoyProcess`. What the
picker tells this Envoy is in `extproc/own_envoy.py`.
"""

from picker.envoy.admin import EnvoyAdmin
from picker.envoy.clusters import reports_cluster
from picker.envoy.config import render_envoy_config
from picker.envoy.folder import EnvoyFolder, private_folder, takers
from picker.envoy.process import EnvoyProcess, find_envoy
from picker.envoy.routes import check_api_keys
from picker.envoy.settings import EnvoySettings
from picker.envoy.shapes import Config, address, assignment, extension, typed
