"""The checks that each pod gives what cache routing needs, and how to fix what it lacks.

`Examination` is `picker doctor`, which sends test requests. `Monitor` is the running picker's
/status, which sends none. Both gather facts (survey.py) and turn them into findings (checks.py).
"""

from picker.doctor.columns import DOCTOR_COLUMNS, rows
from picker.doctor.examination import Diagnosis, Examination
from picker.doctor.facts import PickerFacts
from picker.doctor.findings import Finding, grouped
from picker.doctor.models import ModelFacts
from picker.doctor.monitor import Monitor, Status
from picker.doctor.page import render_status
