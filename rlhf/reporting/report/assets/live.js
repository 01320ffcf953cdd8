// The live page of `rlhf report --watch`. It polls a script beside it for the data's version, loads new data from
// another, and draws it in place. Nothing that the reader is using is redrawn.

const POLL_MILLISECONDS = 1000;
const POINTER_REST_MILLISECONDS = 5000; // a pointer that was left on a chart must not hold updates back for ever
const SELECTIONS = { "held-out": "held.row", groups: "group" }; // the key of each section's chosen item in the address
const shownIn = new Map(); // by section: its data, as JSON

function loadScript(name) {
  return new Promise((resolve) => {
    const script = element("script", { src: `${encodeURIComponent(name)}?${Date.now()}` });
    script.onload = script.onerror = ({ type }) => {
      script.remove();
      resolve(type === "load");
    };
    document.head.append(script);
  });
}

function isOnScreen(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

// Returns whether a section of responses is on the screen or has a chosen item, which the next sample may not hold.
const isBeingRead = (section) =>
  (isOnScreen(section) && section.querySelector(".list button")) || address.get(SELECTIONS[section.id]);

let pointedAt = -Infinity;

// Returns whether the reader is using a readout or a menu, or has selected text that new data would replace.
function isBusy() {
  const { isCollapsed, anchorNode } = getSelection();
  const hasSelection = !isCollapsed && !anchorNode.parentElement?.closest(".browser");
  const hasMenu = CSS.supports("selector(:open)") && document.querySelector("select:open");
  const isPointing = performance.now() - pointedAt < POINTER_REST_MILLISECONDS;
  const hasReadout = isOnScreen(byId("readout")) && (isPointing || document.querySelector("canvas:focus-visible"));
  return hasSelection || hasMenu || hasReadout;
}

// Starts a section of responses with new data. If it is being read, a button offers to do so instead.
function browseWhenIdle(section, runs, startSection) {
  const data = JSON.stringify(runs.map((run) => (section.id === "groups" ? run.sampled : [run.heldOut, run.best])));
  const button = section.querySelector(".newer");
  const show = () => {
    shownIn.set(section, data);
    button.hidden = true;
    startSection(runs);
  };
  if (data === shownIn.get(section)) button.hidden = true;
  else if (shownIn.has(section) && isBeingRead(section)) button.hidden = false;
  else show();
  button.onclick = () => {
    address.set({ [SELECTIONS[section.id]]: null, ...(section.id === "groups" && { step: null }) });
    show();
    section.focus({ preventScroll: true });
  };
}

// Calls `draw`, and then scrolls so that the topmost section on the screen is where it was.
function keepingPlace(draw) {
  const sections = [...document.querySelectorAll("section")];
  const anchor = scrollY > 0 && sections.find((section) => section.getBoundingClientRect().bottom > innerHeight / 3);
  const top = anchor && anchor.getBoundingClientRect().top;
  draw();
  if (anchor) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

async function followReport({ name, version }) {
  const status = byId("live");
  let [latest, wasWatched] = [version, false];
  const showStatus = () => {
    const time = new Date(Number(version) / 1e6).toLocaleTimeString();
    fill(status, element("b", {}, latest > version ? "● Paused" : "● Live"), ` · updated at ${time}`);
  };
  for (const event of ["pointermove", "pointerdown"]) addEventListener(event, () => (pointedAt = performance.now()));
  window.receiveVersion = (received) => (latest = received);
  window.receiveReport = (text) => {
    const report = JSON.parse(text);
    version = report.live.version;
    keepingPlace(() => showReport(report, browseWhenIdle));
  };
  status.hidden = false;
  showStatus();
  while (await loadScript(`${name}.version.js`)) {
    wasWatched = true;
    if (latest !== version && !document.hidden && !isBusy()) await loadScript(`${name}.data.js`);
    showStatus();
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  }
  // The command has ended, and has left the final report in this page's file.
  const reload = () => {
    keepPlace();
    location.reload();
  };
  const isInUse = isBusy() || [...shownIn.keys()].some(isBeingRead);
  if (wasWatched && !isInUse) return reload();
  status.className = "card ended";
  fill(status, "No longer updated. ", element("button", { className: "control", onclick: reload }, "Reload"));
}
