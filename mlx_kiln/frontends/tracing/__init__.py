"""What the frontends that trace a live model share: its calls, and their nested forms."""
