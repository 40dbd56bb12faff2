"""Finds the pool's members through the Kubernetes API."""

from picker.discovery.kubernetes.api import Connection
from picker.discovery.kubernetes.discovery import Discovery
from picker.discovery.kubernetes.informer import Informer, Query, Timing
from picker.discovery.kubernetes.objects import Metadata, Pod
from picker.discovery.kubernetes.rules import RuleWatcher
