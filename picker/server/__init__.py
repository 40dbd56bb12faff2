"""The live service: wiring, metrics, admin routes and the Envoy child process."""
