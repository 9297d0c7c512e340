# Remove the two marks below, and give your own details. The SEC refuses requests without them.
# web:
#   user_agent: "YOUR NAME YOUR@EMAIL"

budget: {usd: 4.00}
limits: {iterations: 30}

policy:
  # The coder works from what the researcher read on the web. In a sandbox that confines it, its code
  # runs anyway. If you accept gaps in the sandbox, each `code_exec` asks first.
  allow: ["write(out/**)"]
  deny: [shell]   # It would ask each time, and `code_exec` is enough to run the tests.
