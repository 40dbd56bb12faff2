"""The pool's members (discovery.py) and traffic rules (rules.py), from the Kubernetes API.

Both rest on informer.py, which lists and watches objects over api.py's connection.
"""

from picker.discovery.kubernetes.api import default_namespace
from picker.discovery.kubernetes.discovery import Discovery
from picker.discovery.kubernetes.informer import Informer, Query
from picker.discovery.kubernetes.objects import Metadata, Pod
from picker.discovery.kubernetes.rules import RuleWatcher
