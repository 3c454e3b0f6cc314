// Keeps a page up to date, by fetching it again and changing only what differs.
// That keeps the focus, the scroll positions and what has been typed.
import "./player.js";

const PATIENCE_MILLISECONDS = 60_000;
const main = document.querySelector("main");
const trouble = document.getElementById("trouble");

function update(shown, wanted) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.data !== wanted.data) shown.data = wanted.data;
    return;
  }
  for (const { name } of [...shown.attributes]) {
    if (name !== "open" && !wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const children = [...wanted.childNodes];
  const ids = new Set(children.map((child) => child.id));
  for (const own of [...shown.children]) if (own.id && !ids.has(own.id)) own.remove();
  let next = shown.firstChild;
  for (const child of children) {
    const match = child.id ? [...shown.children].find((own) => own.id === child.id) : next;
    if (!match || match.nodeName !== child.nodeName || match.id !== child.id) {
      shown.insertBefore(child, next);
      continue;
    }
    while (next !== match && !next.id) [next] = [next.nextSibling, next.remove()];
    if (next === match) next = next.nextSibling;
    else shown.insertBefore(match, next);
    update(match, child);
  }
  while (next) [next] = [next.nextSibling, next.remove()];
}

async function refresh() {
  let message = "The dashboard does not answer.";
  try {
    const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
    const response = await fetch(location.href, { signal });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    // A page that shows an error already has nothing to lose.
    if (response.ok || document.getElementById("message")) {
      update(main, page.querySelector("main"));
      document.title = page.title;
      document.getElementById("act").replaceChildren(...page.getElementById("act").childNodes);
      message = "";
    } else {
      message = page.getElementById("message").textContent;
    }
  } catch (error) {
    console.warn(error);
  }
  const text = message && `${message} What is shown below may be out of date.`;
  if (trouble.textContent !== text) trouble.textContent = text;
  trouble.hidden = !message;
}

document.addEventListener("submit", ({ submitter }) => {
  if (submitter?.dataset.busy) submitter.textContent = submitter.dataset.busy;
});

const eager = document.querySelector("[data-presses-itself]");
if (eager) {
  // Not by submitting the form, which would add a step to the browser's history.
  const body = new FormData(eager.form);
  eager.disabled = true;
  eager.textContent = "Replaying…";
  await fetch(location.href, { method: "POST", body }).catch(console.warn);
  await refresh();
}
while (Number(main.dataset.refresh)) {
  await new Promise((resolve) => setTimeout(resolve, 1000 * main.dataset.refresh));
  if (!document.hidden) await refresh();
}
