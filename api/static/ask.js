// The respondent's page. It imports nothing, because a public proxy forwards only /page/ask.* (docs/asking.md).

const parameters = new URLSearchParams(location.search);
const token = encodeURIComponent(parameters.get("study") ?? "");
/** @type {(id: string) => any} */
const getElement = (id) => document.getElementById(id);
const getStudyUrl = (path) => `v1/study${path}?study=${token}`;
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Return the respondent's id from the query string, generating one if it is absent. */
function getRespondentId() {
  const suppliedId = ["respondent", "PROLIFIC_PID", "workerId"]
    .map((name) => parameters.get(name))
    .find(Boolean);
  if (suppliedId) return suppliedId;
  // The generated id is stored in the URL, so that it survives a reload even if web storage is blocked.
  const randomId = [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("");
  parameters.set("respondent", `guest-${randomId}`);
  history.replaceState(null, "", `?${parameters}`);
  return parameters.get("respondent");
}

function setErrorMessage(message) {
  getElement("error").textContent = message;
  getElement("error").hidden = !message;
}

function showSection(section) {
  for (const id of ["welcome", "screen", "end"]) getElement(id).hidden = id !== section;
}

/** Send an idempotent request and return its JSON body. Retry after a network error, a 429 or a 5xx. */
async function sendWithRetry(path, body) {
  const request = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  for (;;) {
    const response = await fetch(getStudyUrl(path), request).catch(() => null);
    const result =
      response?.status < 500 && response.status !== 429 && (await response.json().catch(() => null));
    if (result) {
      setErrorMessage("");
      if (response.ok) return result;
      throw new Error(result.detail);
    }
    setErrorMessage(response ? "The server is busy. Trying again…" : "The connection is lost. Trying again…");
    await sleep(1500);
  }
}

/** Load the study's image `number` into the element `image`, with up to 20 attempts. */
async function loadImage(image, number) {
  for (let attempt = 0; attempt < 20; attempt++) {
    image.src = getStudyUrl(`/images/${number}`);
    try {
      await image.decode();
      return setErrorMessage("");
    } catch {
      setErrorMessage("An image did not load. Trying again…");
      await sleep(1500);
    }
  }
  throw new Error("an image cannot be loaded. Reload the page to go on.");
}

/** Display the screen of `turn` once all its images have loaded, and resolve to the respondent's answer. */
async function collectAnswer(study, turn) {
  const chosenIndices = [];
  const buttons = turn.options.map((_, index) => {
    const button = document.createElement("button");
    button.append(Object.assign(new Image(), { alt: `Option ${index + 1}` }));
    button.onclick = () => {
      if (chosenIndices.includes(index)) chosenIndices.splice(chosenIndices.indexOf(index), 1);
      else if (chosenIndices.push(index) > study.choose) chosenIndices.shift();
      updateSelection();
    };
    return button;
  });
  const updateSelection = () => {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", chosenIndices.includes(index)));
    getElement("next").disabled = chosenIndices.length !== study.choose;
  };
  const probe = Object.assign(getElement("probe").cloneNode(), { hidden: turn.probe === null });
  await Promise.all([
    ...buttons.map((button, index) => loadImage(button.firstChild, turn.options[index])),
    probe.hidden || loadImage(probe, turn.probe),
  ]);

  const instruction = probe.hidden
    ? "the two that are most alike"
    : `the ${study.choose > 1 ? study.choose : "one"} most like the first image`;
  getElement("instruction").textContent =
    `Screen ${turn.number + 1} of ${study.screens}. Choose ${instruction}.`;
  Object.assign(getElement("progress"), { max: study.screens, value: turn.number });
  Object.assign(getElement("skip"), {
    hidden: !turn.skips,
    disabled: false,
    textContent: `Skip (${turn.skips} left)`,
  });
  getElement("probe").replaceWith(probe);
  getElement("options").replaceChildren(...buttons);
  updateSelection();
  showSection("screen");
  buttons[0].focus({ preventScroll: true });

  const startTime = performance.now();
  const answer = await new Promise((resolve) => {
    getElement("next").onclick = () => resolve([...chosenIndices]);
    getElement("skip").onclick = () => resolve([]);
  });
  for (const button of [...buttons, getElement("next"), getElement("skip")]) button.disabled = true;
  return { number: turn.number, chosen: answer, milliseconds: performance.now() - startTime };
}

getElement("options").onkeydown = (event) => {
  const buttons = [...getElement("options").children];
  const offset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -4, ArrowDown: 4 }[event.key];
  if (offset) buttons[buttons.indexOf(event.target) + offset]?.focus();
  else if (event.key === "Enter") getElement("next").click();
  else return;
  event.preventDefault();
};

/** Obtain consent, present the remaining screens and display the completion code. */
async function runStudy() {
  const respondent = getRespondentId();
  const study = await sendWithRetry("");
  getElement("question").textContent = study.question;
  const hasConsented = history.state === "agreed";
  if (!hasConsented) {
    getElement("consent").textContent = study.consent;
    getElement("screen-count").textContent =
      `There are ${study.screens} screens. Your choices and the time that each takes are recorded.`;
    getElement("begin").textContent = study.consent ? "I agree. Begin" : "Begin";
    showSection("welcome");
    await new Promise((resolve) => (getElement("begin").onclick = resolve));
    history.replaceState("agreed", "");
  }
  let turn = await sendWithRetry("/turn", { respondent });
  while (turn.options.length)
    turn = await sendWithRetry("/answers", { respondent, ...(await collectAnswer(study, turn)) });

  getElement("question").textContent = "Thank you";
  getElement("code").textContent = turn.code;
  showSection("end");
  getElement("question").focus();
  if (turn.redirect) {
    Object.assign(getElement("redirect-link"), { href: turn.redirect, hidden: false });
    location.assign(turn.redirect);
  }
}

runStudy().catch((error) => {
  showSection(null);
  getElement("question").textContent = "This study cannot go on";
  setErrorMessage(error.message[0].toUpperCase() + error.message.slice(1));
});
