// Follows `runs/<id>/events`, and calls `onChange` with all that a page needs to show the run:
//
//   items       answers, {type: "answer", id, text}, and progress, {type: "progress", name, data}
//   approvals   {id, title, content, preview, needsNote, url, approve(note), reject(note)}
//   status      "working", "waiting", "completed", "failed", "rejected", "cancelled" or "gone"
//   waitingFor  "approval", "event", "timer", "other" or null
//
// It returns a function that stops it. Put every text into the page with `textContent`.

const RETRY_MILLISECONDS = 2000;

export function watch(url, onChange, { csrfToken } = {}) {
  let items = [];
  let state = { status: "working", waitingFor: null, approvals: [] };
  let source, retry, showing;
  let isCaughtUp = false;
  let isStopped = false;

  const answer = (id) => items.find((item) => item.id === id);

  const handlers = {
    // Each connection gives the feed from its start. Showing that bit by bit would flicker.
    RUN_STARTED: () => (isCaughtUp = false),
    CUSTOM: ({ name, value }) => items.push({ type: "progress", name, data: value ?? null }),
    TEXT_MESSAGE_START: ({ messageId: id }) =>
      answer(id) || items.push({ type: "answer", id, text: "" }),
    TEXT_MESSAGE_CONTENT: ({ messageId, delta }) => (answer(messageId).text += delta),
    MESSAGES_SNAPSHOT({ messages, metadata }) {
      const texts = new Map(messages.map(({ id, content }) => [id, content]));
      items = items.filter((item) => (item.id ? texts.has(item.id) : !metadata?.reset));
      for (const [id, text] of texts) answer(id).text = text;
    },
    STATE_SNAPSHOT({ snapshot }) {
      state = snapshot.durable;
      isCaughtUp = true;
      if (state.status !== "working" && state.status !== "waiting") source.close();
    },
  };

  function connect() {
    source = new EventSource(url);
    source.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      handlers[event.type]?.(event);
      showing ??= setTimeout(show);
    };
    // The browser reconnects by itself, except after an error status, such as a proxy's 502.
    source.onerror = async () => {
      if (source.readyState !== EventSource.CLOSED) return;
      const response = await fetch(url, { method: "HEAD" }).catch(() => null);
      if (isStopped) return;
      if (response?.status === 404) {
        state = { status: "gone", waitingFor: null, approvals: [] };
        isCaughtUp = true;
        show();
      } else {
        retry = setTimeout(connect, RETRY_MILLISECONDS);
      }
    };
  }

  function show() {
    showing = null;
    if (isStopped || !isCaughtUp) return;
    const approvals = state.approvals.map((approval) => ({
      ...approval,
      approve: (note = "") => decide(approval, { approved: true, note }),
      reject: (note = "") => decide(approval, { approved: false, note }),
    }));
    onChange({ ...state, approvals, items: items.map((item) => ({ ...item })) });
  }

  // If the decision is refused, the promise is rejected with an error that says why.
  async function decide({ id }, payload) {
    const resume = [{ interruptId: id, status: "resolved", payload }];
    const response = await fetch(url, {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-CSRFToken": csrfToken ?? "" },
      body: JSON.stringify({ threadId: id, runId: id, messages: [], resume }),
    });
    if (response.ok) return response.body.cancel(); // What follows comes through the EventSource.
    const refusal = await response.json().catch(() => ({}));
    const hint = response.status === 403 ? " Check the csrfToken given to watch()." : "";
    throw new Error(refusal.error ?? `The server answered ${response.status}.${hint}`);
  }

  connect();
  return () => {
    isStopped = true;
    source.close();
    clearTimeout(retry);
  };
}
