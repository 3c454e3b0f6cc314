// Sends the form without leaving the page, so that a refusal keeps the files that were chosen.
const form = document.getElementById("submission");
const button = form.querySelector("button");
const label = button.textContent;

function ready() {
  button.disabled = false;
  button.textContent = label;
}

function complaint(text) {
  const properties = { id: "message", className: "error", role: "alert", textContent: text };
  return Object.assign(document.createElement("div"), properties);
}

function show(message) {
  document.getElementById("message")?.remove();
  form.querySelector("h1").after(message);
  message.scrollIntoView({ block: "nearest" });
  ready();
}

async function send() {
  let response, text;
  try {
    response = await fetch(form.action, { method: "POST", body: new FormData(form) });
    text = await response.text();
  } catch {
    // A browser refuses to send a file that was edited after it was chosen.
    show(complaint("The form did not arrive. If you have edited a file, choose that file again."));
    return;
  }
  if (response.redirected) {
    location.assign(response.url);
    return;
  }
  const page = new DOMParser().parseFromString(text, "text/html");
  show(page.getElementById("message") ?? complaint("The session has ended; reload this page."));
  document.getElementById("untested")?.remove();
  const untested = page.getElementById("untested");
  const { policy } = form.elements;
  if (untested && !policy.files.length) policy.closest("label").after(untested);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  button.disabled = true;
  send();
});
// The back button may bring the page back as it was left, with its button disabled.
window.addEventListener("pageshow", ready);
