// The view lives in the address and nowhere else, so a reload, Back and a shared link all show the same thing.

const address = {
  values: new URLSearchParams(location.hash.slice(1)),
  watchers: [],
  gesture: null,

  get: (key) => address.values.get(key),
  all: (key) => address.values.getAll(key),

  // A value is one or a list, and null is the default.
  with(changes) {
    const values = new URLSearchParams(address.values);
    for (const [key, value] of Object.entries(changes)) {
      values.delete(key);
      for (const one of [value ?? []].flat()) values.append(key, one);
    }
    return values;
  },

  // The changes of one gesture, such as typing a word, are one step for Back.
  set(changes, gesture = null) {
    const values = address.with(changes);
    if (String(values) === String(address.values)) return;
    const continues = gesture && gesture === address.gesture;
    if (!continues) keepPlace();
    address.show(values, gesture);
    history[continues ? "replaceState" : "pushState"]({ top: scrollY }, "", `#${values}`);
  },

  // Calls `draw` now, and whenever one of the keys changes. With no keys, that is any key.
  watch(keys, draw) {
    const read = () => (keys ? JSON.stringify(keys.map(address.all)) : String(address.values));
    let drawn = read();
    address.watchers.push(() => drawn !== (drawn = read()) && draw());
    draw();
  },

  show(values, gesture = null) {
    Object.assign(address, { values, gesture });
    address.watchers.forEach((watcher) => watcher());
  },
};

// The browser would restore the scroll position before the page is drawn, and then push it down as charts appear.
history.scrollRestoration = "manual";
const keepPlace = () => history.replaceState({ top: scrollY }, "");
const restorePlace = () => history.state && scrollTo(0, history.state.top);
for (const event of ["scrollend", "beforeunload"]) addEventListener(event, keepPlace);

addEventListener("popstate", () => {
  address.show(new URLSearchParams(location.hash.slice(1)));
  restorePlace();
});
