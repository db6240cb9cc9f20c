"""What the frontends that trace a live model share: its calls, and watching it for changes."""
