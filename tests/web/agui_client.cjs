// The real AG-UI client. It approves each interrupt, and prints what it holds after each request.
const { HttpAgent } = require("../../.npm/node_modules/@ag-ui/client");

const [url, headers] = process.argv.slice(2);
const agent = new HttpAgent({
  url,
  headers: JSON.parse(headers),
  initialMessages: [{ id: "mine", role: "user", content: "Refund, please." }],
  initialState: { theme: "dark" },
});
agent.subscribe({ onTextMessageContentEvent: ({ event }) => console.log(`got ${event.delta}`) });

(async () => {
  do {
    const resume = agent.pendingInterrupts.map(({ id }) => ({
      interruptId: id,
      status: "resolved",
      payload: { approved: true },
    }));
    await agent.runAgent({ resume });
    const { messages, state, pendingInterrupts: interrupts } = agent;
    console.log(JSON.stringify({ texts: messages.map((one) => one.content), state, interrupts }));
  } while (agent.pendingInterrupts.length);
})();
