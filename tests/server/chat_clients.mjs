// Chats through a real client. Each line of input is an action, and each line of output the result.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const require = createRequire(`${process.env.COVEY_TEST_CLIENTS}/`);
const [protocol, url, token] = process.argv.slice(2);
const headers = { Authorization: `Bearer ${token}` };

function agUi() {
  const { HttpAgent } = require("@ag-ui/client");
  const agent = new HttpAgent({ url, headers, threadId: "t" });
  return async ({ say, resume }) => {
    if (say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: say });
    const events = [];
    await agent.runAgent({ resume }, { onEvent: ({ event }) => void events.push(event) });
    return { events, messages: agent.messages, interrupts: agent.pendingInterrupts };
  };
}

function aiSdk() {
  const ai = require("ai");
  const state = {
    status: "ready",
    messages: [],
    pushMessage: (message) => state.messages.push(message),
    popMessage: () => state.messages.pop(),
    replaceMessage: (index, message) => (state.messages[index] = message),
    snapshot: structuredClone.bind(globalThis),
  };
  let finished;
  const isDecided = ai.lastAssistantMessageIsCompleteWithApprovalResponses;
  const chat = new ai.AbstractChat({
    id: "t",
    state,
    transport: new ai.DefaultChatTransport({ api: url, headers }),
    sendAutomaticallyWhen: isDecided,
    onFinish: () => finished(),
    onToolCall: () => process.exit(3),
  });
  return async ({ say, files, decide, regenerate }) => {
    const reply = new Promise((resolve) => (finished = resolve));
    if (decide) await chat.addToolApprovalResponse(decide);
    else await (regenerate ? chat.regenerate() : chat.sendMessage({ text: say, files }));
    await reply;
    return { ...chat.lastMessage, error: chat.error?.message, sendsAgain: isDecided(state) };
  };
}

const act = { "ag-ui": agUi, "ai-sdk": aiSdk }[protocol]();
for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await act(JSON.parse(line))));
}
