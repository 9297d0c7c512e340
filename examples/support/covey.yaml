budgets:
  - {per: user, window: 1d, usd: 1}
  - {window: 1d, usd: 100}    # all customers together

knowledge:
  handbook:
    paths: [handbook]
    description: The shop's terms for refunds and payments, and help with its products.

limits:
  iterations: 10

server:
  jwt:    # customers
    secret_env: JWT_SECRET
    audience: support
    agents: [triage]
  tokens:
    staff: {role: approve, token_env: STAFF_TOKEN}
