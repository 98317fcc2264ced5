"""Changes to a forward graph that both a trainable export and `generate_artifacts` make."""
