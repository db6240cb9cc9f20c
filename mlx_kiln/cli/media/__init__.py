"""Pictures, sounds and volumes as a model's inputs and outputs."""
