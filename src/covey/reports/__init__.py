"""Views of the journal: conversations, trees of steps, audit trails, feedback and traces."""
