"""Why one request hit or missed, as far as the decision log can tell.

search.py finds the request and what came before it, and sentence.py puts that in plain words.
"""

from picker.analysis.explain.search import find_decision
from picker.analysis.explain.sentence import summarise
