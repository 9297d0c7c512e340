"""Views of the journal: conversations, trees of steps, audit trails, traces and comparisons."""
