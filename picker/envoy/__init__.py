from picker.envoy.config import render_envoy_config
from picker.envoy.folder import EnvoyFolder, private_folder, takers
from picker.envoy.process import EnvoyProcess, find_envoy
from picker.envoy.routes import check_api_keys
from picker.envoy.settings import EnvoySettings
from picker.envoy.shapes import Config, address, assignment, extension, typed
