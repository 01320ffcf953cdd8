// What the training groups and the held-out section share: views of prompts, responses and conversations, and the list.

const outcome = ({ reward, correct }) => (reward === null ? "unscored" : correct ? "correct" : "incorrect");
const NOT_TRAINED = new Map([
  ["flat", "not trained: its group is flat"],
  ["surplus", "not trained: the step had enough groups"],
  ["overlong", "not trained: overlong filtering"],
]);

function promptViews({ prompt, reference }) {
  const expected = reference === null ? [] : conversationView({ messages: [{ role: "reference", text: reference }] });
  return [...conversationView({ messages: prompt }), ...expected];
}

function responseView(response, isShaped) {
  const { reward, tokens, truncated, masked, notTrained, sequences, verdicts, marks, sampledText } = response;
  const facts = [
    tokens !== null && counted(tokens, "token"),
    sequences && counted(sequences, "sequence"),
    truncated && "truncated",
    masked && "kept out of the loss",
    NOT_TRAINED.get(notTrained),
  ];
  const verdictView = ([name, score, reason]) =>
    element("p", { className: "note verdict" }, element("b", {}, `${name}: ${score ?? "no score"}`), reason);
  return element(
    "article",
    { className: `response ${isShaped ? "neutral" : outcome(response)}` },
    element("span", { className: "outcome" }, reward === null ? "Unscored" : `Reward ${reward}`),
    note(joined(...facts)),
    ...(marks && !sampledText ? [] : conversationView(response)),
    marks && rewardedView(sampledText ?? response.messages[0].text, marks, sampledText && "rewards within the turns"),
    ...verdicts.map(verdictView),
  );
}

// Process rewards: each is shown where it was earned.

const MAX_REWARD_BADGES = 60; // more would bury the text, so then only the shading and its tooltips remain

const signed = (reward) => (reward > 0 ? "+" : "") + rounded(reward);
const signOf = (reward) => (reward > 0 ? "gain" : reward < 0 ? "loss" : "");
const rewardBadge = (reward, label = "") =>
  element("b", { className: `earned ${signOf(reward)}` }, label + signed(reward));

// Returns a text with each reward after the part that earned it, which is shaded by the reward's size.
// A mark is [end, reward], where `end` counts code points.
function rewardedView(text, marks, caption) {
  const characters = [...text];
  const isDense = marks.length > MAX_REWARD_BADGES;
  // The last holds the final reward, which would make all the others pale.
  const largest = marks.slice(0, -1).reduce((most, [, reward]) => Math.max(most, Math.abs(reward)), 0) || 1;
  const parts = marks.flatMap(([end, reward], at) => {
    const earner = characters.slice(marks[at - 1]?.[0] ?? 0, end).join("");
    const body = earner.replace(/\n+$/, ""); // a badge stays on the line that earned it
    const style = `--strength: ${Math.round(30 * Math.min(1, Math.abs(reward) / largest))}%`;
    const shaded = element("span", { className: `earner ${signOf(reward)}`, title: signed(reward), style }, body);
    return [shaded, (!isDense || at === marks.length - 1) && rewardBadge(reward), earner.slice(body.length)];
  });
  const hint = isDense && `${counted(marks.length, "reward")}; point at the text to read one`;
  const rest = characters.slice(marks.at(-1)[0]).join("");
  return messageView("", "rewarded", [caption, hint], element("pre", {}, ...parts, rest));
}

const excerptOf = ({ prompt }, otherwise) =>
  element("span", { className: "excerpt" }, (prompt.length && messageText(prompt.at(-1)).slice(0, 200)) || otherwise);

// Returns all the text that a search looks through, for one prompt and its responses.
function textOf({ prompt, reference }, responses) {
  const messages = [...prompt, ...responses.flatMap((response) => response.messages)];
  const reasons = responses.flatMap(({ verdicts }) => verdicts.map(([, , reason]) => reason));
  return [reference, ...messages.map(messageText), ...reasons].join("\n");
}

// Conversations: who spoke, each call with its reply, and which text was trained.

const THINKING = /(<think>.*?(?:<\/think>|$)|^(?:(?!<think>).)*?<\/think>)/s; // the prompt may have opened the block

const messageText = ({ reasoning, text, name, calls = [] }) =>
  [reasoning, text, name, ...calls.map((call) => `${call.name}(${call.arguments})`)].filter(Boolean).join("\n");

// Returns the elements that show `messages`. Only an episode has `turns`: one for each assistant message, or an empty
// list if the log's turns do not match them.
function conversationView({ messages, turns, turnRewards, sequences, masked, reward, notTrained, isHeldOut }) {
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
    const caption = index < 0 ? [context] : turnCaption(index, status, turns[index], turnRewards?.[index]);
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

// Returns the tool replies by the number of their call: `direct` ones follow it, and `late` ones come after others have
// spoken, as a sub-agent's do.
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

// Returns the rules that mark where another token sequence begins or continues, by the message that each precedes.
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

function turnCaption(index, status, turn, reward) {
  const flags = (turn?.flags ?? []).map((flag) => element("b", { className: "flag" }, flag));
  const earned = typeof reward === "number" && rewardBadge(reward, "reward ");
  return [`turn ${index + 1}`, element("b", {}, status), turn && counted(turn.tokens, "token"), ...flags, earned];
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

// The browser: a list beside the details of its chosen item, with its search box and run selector. Items have a `key`.

const LISTED_AT_ONCE = 200;

// Normalizes text for searching, so that case and the amount of white space do not matter.
const searchable = (text) => (text ?? "").toLowerCase().replace(/\s+/g, " ").trim();

function showSearch(input, text) {
  if (input.value !== (text ?? "")) input.value = text ?? "";
  return searchable(text);
}

function offerRuns(select, runs, wanted) {
  const labels = shortened(runs.map(({ name }) => name));
  const options = runs.map(({ name }, at) => [name, labels[at]]);
  const chosen = offer(select, options, wanted);
  return runs.find(({ name }) => name === chosen);
}

// Sets up a list and its detail pane. The list is one Tab stop: arrows move in it, and Enter or Tab goes to the pane.
function startBrowser(list, pane, { entry, detail, onChoose }) {
  let [items, buttons, chosen] = [[], [], -1];
  const more = element("button", { className: "more", tabIndex: -1, onclick: () => listUpTo(buttons.length) });

  function listUpTo(index) {
    if (index < buttons.length) return;
    const added = items
      .slice(buttons.length, index + LISTED_AT_ONCE)
      .map((item) => element("button", { tabIndex: -1, onclick: () => onChoose(item.key) }, ...entry(item)));
    buttons.push(...added);
    more.remove();
    more.textContent = `Show more (${plain(items.length - buttons.length)} left)`;
    list.append(...added, ...(buttons.length < items.length ? [more] : []));
  }

  function choose(key) {
    const index = Math.max(
      0,
      items.findIndex((item) => item.key === key),
    );
    if (index === chosen || !items.length) return;
    listUpTo(index);
    const button = buttons[index];
    if (chosen >= 0) Object.assign(buttons[chosen], { ariaCurrent: "false", tabIndex: -1 });
    Object.assign(button, { ariaCurrent: "true", tabIndex: 0 });
    chosen = index;
    fill(pane, ...detail(items[index]));
    pane.scrollTop = 0;
    if (list.contains(document.activeElement)) button.focus({ preventScroll: true });
    // scrollIntoView would move the whole page too.
    const least = button.offsetTop + button.offsetHeight - list.clientHeight;
    list.scrollTop = Math.min(button.offsetTop, Math.max(least, list.scrollTop));
  }

  list.onkeydown = (event) => {
    const index = placeAfterKey(event, chosen, items.length, 10);
    if (index !== null) onChoose(items[index].key, list.id);
    else if (event.key === "Enter") pane.focus();
    else return;
    event.preventDefault();
  };
  pane.onkeydown = ({ key }) => void (key === "Escape" && buttons[chosen]?.focus());

  return {
    choose,
    key: () => items[chosen]?.key,
    list(newItems, key) {
      [items, buttons, chosen] = [newItems, [], -1];
      fill(list);
      fill(pane);
      listUpTo(0);
      choose(key);
    },
  };
}
