// Messages as a conversation: who spoke, each call with its reply, and which text was trained.

const THINKING = /(<think>.*?(?:<\/think>|$)|^(?:(?!<think>).)*?<\/think>)/s; // the prompt may have opened the block

const messageText = ({ reasoning, text, name, calls = [] }) =>
  [reasoning, text, name, ...calls.map((call) => `${call.name}(${call.arguments})`)].filter(Boolean).join("\n");

// Only an episode has `turns`: one for each assistant message, or none if the log's turns do not match them.
function conversationView({ messages, turns, sequences, masked, reward, notTrained, isHeldOut }) {
  if (!messages.length) return [note("The log holds no text.", "p")];
  const sampled = turns ? messages.filter(({ role }) => role === "assistant") : [];
  const kind = isHeldOut || masked || notTrained || reward === null ? "sampled" : "trained";
  const status = isHeldOut ? "model" : kind === "trained" ? kind : "not trained";
  const context = turns ? "context" : "";
  const { direct, late } = sortReplies(messages);
  const dividers = sequences && turns?.length ? sequenceDividers(messages, turns, late) : new Map();

  function views(message) {
    if (message.role === "tool") return [replyView(message, context)];
    const index = sampled.indexOf(message);
    const own = index < 0 ? context : kind;
    const caption = index < 0 ? [context] : turnCaption(index, status, turns[index]);
    const calls = (message.calls ?? []).flatMap((call) => {
      const reply = direct.get(call.number);
      if (reply) return [callView(call, own), replyView(reply, context)];
      return [callView(call, own, late.has(call.number) ? "answered below" : "no reply")];
    });
    return [messageView(message.role, own, caption, ...spokenViews(message)), ...calls];
  }

  const inPlace = messages.filter(({ answers }) => !direct.has(answers));
  return inPlace.flatMap((message) => [dividers.get(message), ...views(message)]).filter(Boolean);
}

// By the number of its call. A reply goes under that call, unless others spoke meanwhile, as a sub-agent does.
function sortReplies(messages) {
  const [direct, late] = [new Map(), new Map()];
  let calls = [];
  for (const message of messages) {
    if (message.role !== "tool") calls = message.calls ?? [];
    const follows = calls.some(({ number }) => number === message.answers);
    if (message.answers) (follows ? direct : late).set(message.answers, message);
  }
  return { direct, late };
}

// By the message that it precedes: the first that leads up to a turn of another sequence.
function sequenceDividers(messages, turns, late) {
  const dividers = new Map();
  let [index, begun, first] = [0, 0, null];
  for (const message of messages) {
    if (message.role !== "tool" || late.has(message.answers)) first ??= message;
    if (message.role !== "assistant") continue;
    const { sequence } = turns[index];
    if (sequence !== turns[index - 1]?.sequence) {
      const text = `Sequence ${sequence} ${sequence > begun ? "begins" : "continues"}`;
      dividers.set(first, element("p", { className: "note sequence" }, text));
    }
    [index, begun, first] = [index + 1, Math.max(begun, sequence), null];
  }
  return dividers;
}

function turnCaption(index, status, turn) {
  const flags = (turn?.flags ?? []).map((flag) => element("b", { className: "flag" }, flag));
  return [`turn ${index + 1}`, element("b", {}, status), turn && counted(turn.tokens, "token"), ...flags];
}

function spokenViews({ role, reasoning, text, calls }) {
  const thought = (part) => element("span", { className: "thinking" }, part);
  const parts = role === "assistant" ? text.split(THINKING) : [text];
  const said = parts.map((part, index) => (index % 2 ? thought(part) : part));
  return [
    reasoning && element("pre", { className: "reasoning" }, thought(reasoning)),
    (text || !(reasoning || calls?.length)) && element("pre", {}, ...said),
  ];
}

function callView(call, kind, remark) {
  const text = element("pre", {}, element("b", {}, call.name), `(${call.arguments})`);
  return messageView(`call ${call.number}`, `call ${kind}`, [remark], text);
}

function replyView({ answers, name, text }, context) {
  const caption = [answers && `reply to call ${answers}`, name, context];
  return messageView("tool", `${answers ? "reply " : ""}${context}`, caption, element("pre", {}, text));
}

function messageView(role, kind, caption, ...texts) {
  const facts = caption.filter(Boolean).flatMap((fact, index) => [index && " · ", fact]);
  const above = facts.length && element("p", { className: "note caption" }, ...facts);
  return element(
    "div",
    { className: `message ${kind}` },
    role && element("span", { className: "note role" }, role),
    element("div", { className: "said" }, above, ...texts),
  );
}
