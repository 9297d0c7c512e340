"""One module for each `pattern`: a small agent on `ctx.call`, and the schema of its YAML."""
