triggers:
  paid:
    webhook: {scheme: standard, secret_env: HOOK_SECRET}
    run: order
    id: "order-${body.order}"
  signed:
    webhook: {scheme: standard, secret_env: HOOK_SECRET}
    signal: {run: "order-${body.order}", name: signed}
