# What fails in `.ci/mcp-conformance`, and why. An entry that passes fails the check too.
# Only the scenarios that the revision requires count; the suite reports extensions and goes on.

server:
  # covey serves no resources, and does not declare that optional capability.
  - resources-list
  - resources-read-text
  - resources-read-binary
  - resources-templates-read
  - sep-2164-resource-not-found
  - caching:sep-2549-resources-list-caching-hints
  - caching:sep-2549-resources-templates-list-caching-hints

  # Nor prompts, or completions of their arguments.
  - prompts-list
  - prompts-get-simple
  - prompts-get-with-args
  - prompts-get-embedded-resource
  - prompts-get-with-image
  - completion-complete
  - caching:sep-2549-prompts-list-caching-hints

  # An agent's result is text, JSON or images, and never audio or an embedded resource.
  - tools-call-audio
  - tools-call-embedded-resource
  - tools-call-mixed-content

  # covey asks a client for no input. A person answers approvals, on the page or at a terminal.
  - input-required-result-basic-elicitation
  - input-required-result-basic-sampling
  - input-required-result-basic-list-roots
  - input-required-result-request-state
  - input-required-result-multiple-input-requests
  - input-required-result-multi-round
  - input-required-result-missing-input-response
  - input-required-result-non-tool-request
  - input-required-result-result-type
  - input-required-result-tampered-state
  - input-required-result-capability-check
  - input-required-result-ignore-extra-params

  # So no tool needs a capability of the client, and none can be refused for the lack of one.
  - server-stateless:sep-2575-server-rejects-undeclared-capability
  - server-stateless:sep-2575-missing-capability-http-400
