// What the tabs share. Labels are users' text, so they only ever enter the page as textContent.
const getPart = id => document.getElementById(id);
const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);
const formatCount = count => count.toLocaleString("en");
const refreshers = {};  // What each tab does when it is shown.

function createCard(source, lines, properties = {}) {
  const figure = createElement("figure", properties), caption = createElement("figcaption");
  caption.append(...lines.filter(Boolean).map(line => createElement("span", {textContent: line})));
  const placeholder = createElement("div", {className: "absent", textContent: "No image"});
  figure.append(source ? createElement("img", {src: source, alt: lines[0]}) : placeholder, caption);
  return figure;
}

const getEntryName = entry => entry.pid ?? entry.key.split(/[\\/]/).pop();

// The camera, then the date and the time in the browser's zone.
function describeSighting({camid, time}) {
  const localTime = time ? new Date(time).toLocaleString("sv").split(" ") : [];
  return [camid && `camera ${camid}`, ...localTime];
}

async function sendRequest(path, options = {}) {
  const token = getPart("token").value.trim();
  if (!/^[ -~]*$/.test(token)) throw new Error("The token is wrong: it has characters that are not ASCII.");
  const headers = {...options.headers, ...token && {Authorization: `Bearer ${token}`}};
  const response = await fetch(path, {...options, headers}).catch(() => {
    throw new Error("The server does not answer. Check that cmae-reid serve is still running.");
  });
  if (response.status === 401) {
    throw new Error(`${token ? "The token is wrong" : "A token is required"}. Use the address that serve printed, or enter CMAE_REID_TOKEN above.`);
  }
  const body = await response.json().catch(() => ({detail: `The server answered with status ${response.status}.`}));
  if (!response.ok) throw new Error(replaceFieldNames(body.detail));
  return body;
}

// The server names a parameter as a prefix, as in "k: ...", or in backticks. Replace each with its control's label.
function replaceFieldNames(message) {
  const getLabel = name => {
    const label = document.querySelector(`section:not([hidden]) [name="${name}"]`)?.closest("label");
    return label && (label.firstChild.textContent.trim() || label.textContent.trim());
  };
  return message
    .replace(/^(\w+):/, (text, name) => getLabel(name) ? `${getLabel(name)}:` : text)
    .replace(/`(\w+)`/g, (text, name) => getLabel(name) ? `“${getLabel(name)}”` : text);
}

// Wrap an action so that its failure is shown.
const reportErrors = action => async (...values) => {
  getPart("problem").textContent = "";
  try {
    await action(...values);
  } catch (error) {
    getPart("problem").textContent = error.message;
  }
};

// A form's filled fields. A date and its optional time become one value, with the browser's offset on that day.
function readFields(form) {
  const fields = new URLSearchParams();
  for (const input of form.elements) {
    const label = input.ariaLabel ?? input.closest("label")?.firstChild.textContent.trim();
    if (input.validity.badInput) throw new Error(`${label} is incomplete.`);
    if (input.type === "time" && input.value && !input.previousElementSibling.value) throw new Error(`${label} needs a date.`);
    if (!input.name || !input.value || ["time", "file"].includes(input.type) || (input.type === "checkbox" && !input.checked)) continue;
    fields.set(input.name, input.type === "date" ? formatMoment(input) : input.value);
  }
  return fields;
}

function formatMoment(dateInput) {
  const isEnd = dateInput.name === "until", clock = dateInput.nextElementSibling.value || (isEnd ? "23:59" : "00:00");
  return new Date(`${dateInput.value}T${clock}:${isEnd ? "59.999" : "00"}`).toISOString();
}

async function loadLabels() {
  const [info, labels] = await Promise.all([sendRequest("info"), sendRequest("labels")]);
  getPart("about").textContent = `${formatCount(info.entries)} entries, under model ${info.model.id}.`;
  for (const name of ["cameras", "people"]) getPart(name).replaceChildren(...labels[name].map(label => new Option(label, label)));
  for (const select of document.querySelectorAll("select[name=camera]")) {
    const selected = select.value;
    select.replaceChildren(new Option("all", ""), ...labels.cameras.map(camera => new Option(camera, camera)));
    select.value = labels.cameras.includes(selected) ? selected : "";
  }
}

let currentTab;
const showTab = reportErrors(async name => {
  currentTab = name;
  for (const section of document.querySelectorAll("section")) section.hidden = section.id !== name;
  for (const button of document.querySelectorAll("nav button")) button.ariaPressed = button.dataset.tab === name;
  await Promise.all([loadLabels(), refreshers[name]?.()]);
});

for (const button of document.querySelectorAll("nav button")) button.addEventListener("click", () => showTab(button.dataset.tab));
for (const form of document.forms) form.addEventListener("submit", event => event.preventDefault());
getPart("zone").textContent = Intl.DateTimeFormat().resolvedOptions().timeZone;
// The token leaves the address bar and the history, and lasts as long as this tab.
sessionStorage.token = getPart("token").value = new URLSearchParams(location.search).get("token") ?? sessionStorage.token ?? "";
history.replaceState(null, "", location.pathname);
getPart("token").addEventListener("change", () => {
  sessionStorage.token = getPart("token").value;
  showTab(currentTab);
});
