// A prompt and a scored response, for training groups and held-out prompts alike.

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
  const { reward, tokens, truncated, masked, notTrained, sequences, verdicts } = response;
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
    ...conversationView(response),
    ...verdicts.map(verdictView),
  );
}

const excerptOf = ({ prompt }, otherwise) =>
  element("span", { className: "excerpt" }, (prompt.length && messageText(prompt.at(-1)).slice(0, 200)) || otherwise);

// All that a search looks through.
function textOf({ prompt, reference }, responses) {
  const messages = [...prompt, ...responses.flatMap((response) => response.messages)];
  const reasons = responses.flatMap(({ verdicts }) => verdicts.map(([, , reason]) => reason));
  return [reference, ...messages.map(messageText), ...reasons].join("\n");
}
