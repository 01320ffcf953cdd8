// A list beside the details of its chosen item, and the controls that such lists share. Items have a `key`.

const LISTED_AT_ONCE = 200;

// Case and the amount of white space do not count.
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

// The list is one stop for Tab. Arrows move in it, and Enter or Tab goes on to the details.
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
  pane.addEventListener("keydown", ({ key }) => key === "Escape" && buttons[chosen]?.focus());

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
