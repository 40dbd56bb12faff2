"""From a request body to the tokens that a pod will see.

Start with reader.py, then request.py. They call on `apis` for the shape of each API's body, and on
`tokenizers` for the ids. offline.py does the same for recorded requests.
"""

from picker.prompts.apis import Demand
from picker.prompts.offline import load_tokenizer, read_offline
from picker.prompts.reader import PromptReader
from picker.prompts.request import ParsedRequest, decode_request
from picker.prompts.tokenizers import Answer, Model, PodError, Proof, RefusedError, RenderError
