"""From a request body to the tokens that a pod will see."""
