// The conversation, and the choice of model.

import { streamChat } from "./api.js";
import { byId, count, fromTemplate, keyIn, setNotice } from "./dom.js";

const log = byId("messages");
const prompt = byId("prompt");
// The turns that the next request repeats.
let history = [];
// Aborts the answer that is under way, if there is one.
let running = null;

function addMessage(role, speaker) {
  const message = fromTemplate("message-template");
  message.classList.add(role);
  message.querySelector(".speaker").textContent = speaker;
  log.append(message);
  return message;
}

// Follows new text, unless the reader has scrolled up.
function keepAtEnd(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function requestFor(question) {
  const system = byId("system").value;
  const numberIn = (id) => (byId(id).value === "" ? null : byId(id).valueAsNumber);
  return {
    model: byId("model").value,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...history, question],
    temperature: numberIn("temperature"),
    max_tokens: numberIn("max-tokens"),
  };
}

// Shows new text in batches. Laying out a long answer for each token would freeze the page.
function textWriter(message) {
  const reasoning = message.querySelector(".reasoning");
  let thought = "";
  let answer = "";
  let timer = null;
  let pause = 0;
  function flush() {
    const started = performance.now();
    clearTimeout(timer);
    keepAtEnd(() => {
      reasoning.hidden &&= !thought;
      reasoning.querySelector("div").append(thought);
      message.querySelector(".content").append(answer);
    });
    [thought, answer, timer] = ["", "", null];
    pause = 16 + 4 * (performance.now() - started);
  }
  function add(delta) {
    thought += delta?.reasoning_content ?? "";
    answer += delta?.content ?? "";
    timer ??= setTimeout(flush, pause);
  }
  return { add, flush };
}

// Streams the answer into `message`, and returns its footnote.
async function receive(request, message, signal) {
  const writer = textWriter(message);
  const started = performance.now();
  let usage = null;
  let wasCut = false;
  try {
    for await (const chunk of streamChat(request, keyIn("api-key"), signal)) {
      usage = chunk.usage ?? usage;
      const { delta, finish_reason: reason } = chunk.choices[0] ?? {};
      wasCut ||= reason === "length";
      writer.add(delta);
    }
  } finally {
    writer.flush();
  }
  const seconds = ((performance.now() - started) / 1000).toFixed(1);
  const ending = wasCut ? ", cut at the length limit" : "";
  return `${count(usage.completion_tokens, "token")} in ${seconds} s${ending}`;
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function ask(text) {
  const question = { role: "user", content: text };
  const request = requestFor(question);
  // New chat replaces the array, and so leaves this turn behind.
  const turns = history;
  addMessage("user", "You").querySelector(".content").textContent = text;
  const message = addMessage("assistant", request.model || "Assistant");
  message.ariaBusy = "true";
  log.scrollTop = log.scrollHeight;
  setRunning(new AbortController());

  let footnote = "";
  let failure = "";
  try {
    footnote = await receive(request, message, running.signal);
  } catch (error) {
    if (running.signal.aborted) footnote = "Stopped";
    else failure = `Failed: ${error.message}`;
    if (error.needsKey) byId("keys").open = true;
  }
  setRunning(null);
  keepAtEnd(() => {
    message.ariaBusy = null;
    message.querySelector(".footnote").textContent = footnote;
    setNotice(message.querySelector(".notice"), failure);
  });

  const answer = message.querySelector(".content").textContent;
  if (failure) prompt.value ||= text;
  else turns.push(question, { role: "assistant", content: answer });
}

export function showModels(names) {
  const select = byId("model");
  const chosen = select.value;
  select.hidden = names.length === 0;
  if (JSON.stringify(names) === JSON.stringify([...select.options].map((o) => o.value))) return;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

export function startChat() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    const text = prompt.value;
    if (running || !text.trim()) return;
    prompt.value = "";
    prompt.focus();
    ask(text);
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", () => {
    running?.abort();
    history = [];
    log.replaceChildren();
    prompt.focus();
  });
}
