"""Checks that each pod gives what cache routing needs."""

from picker.doctor.examination import Diagnosis, Examination
from picker.doctor.facts import PickerFacts
from picker.doctor.monitor import Monitor, Status
from picker.doctor.page import render_status
from picker.doctor.terminal import print_diagnosis
