"""Collections of documents, which agents search and cite."""
