// The workers, with their load and cache.

import { byId, count, fromTemplate, setText } from "./dom.js";

function showMeter(label, value, most, text) {
  setText(label.querySelector("span"), text);
  Object.assign(label.querySelector("meter"), { max: most, value });
}

function showWorker(card, worker) {
  const part = (name) => card.querySelector(`.${name}`);
  const showBlocks = (name, blocks, most) => {
    const tokens = (blocks * worker.block_size).toLocaleString("en");
    showMeter(part(name), blocks, most, `${tokens} of ${count(most * worker.block_size, "token")}`);
  };
  const role = worker.role === "both" ? "prefill and decode" : worker.role;
  card.classList.toggle("draining", worker.state === "draining");
  setText(part("address"), worker.address);
  setText(part("state"), worker.state);
  setText(part("model"), worker.model);
  setText(part("about"), `${worker.device} · ${role} · ${worker.id}`);
  const { num_running: running, num_waiting: waiting, max_num_seqs: most } = worker;
  showMeter(part("load"), running, most, `${running} of ${most} running, ${waiting} waiting`);
  showBlocks("used", worker.num_used_blocks, worker.num_blocks);
  showBlocks("cached", worker.num_cached_blocks, worker.num_blocks + worker.num_host_blocks);
}

// `status` is the reply of admin/status, or null if there was none.
export function showCluster(status) {
  const workers = status?.workers ?? [];
  const cards = byId("workers");
  while (cards.children.length > workers.length) cards.lastElementChild.remove();
  while (cards.children.length < workers.length) cards.append(fromTemplate("worker-template"));
  workers.forEach((worker, index) => showWorker(cards.children[index], worker));
  const summary = status &&
    `${count(workers.length, "worker")}, ${count(status.num_queued_requests, "request")} queued`;
  setText(byId("cluster-summary"), summary ?? "");
}
