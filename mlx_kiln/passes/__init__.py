"""Graph to Graph. `pipeline` has the ordered list."""
