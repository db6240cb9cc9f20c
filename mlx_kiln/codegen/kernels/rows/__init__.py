"""Row regions: several reductions over each row, and the ops around them, in one launch."""
