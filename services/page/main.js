// Starts the chat, and keeps the models and the cluster's status up to date.

import { getJson } from "./api.js";
import { showModels, startChat } from "./chat.js";
import { showCluster } from "./cluster.js";
import { byId, keyIn, setNotice } from "./dom.js";

const REFRESH_MS = 1000;

// Passes each reply of `path` to `show`, or null if the call fails. The server logs refusals, so a
// refused key is not sent again until the user has entered another.
function follow({ path, keyId, notice, subject, show }) {
  let timer;
  let latest = 0;

  async function refresh() {
    clearTimeout(timer);
    const call = ++latest;
    const { reply = null, error } = await getJson(path, keyIn(keyId)).then(
      (reply) => ({ reply }),
      (error) => ({ error }),
    );
    if (call !== latest) return;
    setNotice(notice, error ? `Cannot show ${subject}: ${error.message}` : "");
    show(reply);
    if (error?.needsKey) byId("keys").open = true;
    // A hidden tab gets no frames, and so asks nothing.
    else timer = setTimeout(() => requestAnimationFrame(refresh), REFRESH_MS);
  }

  byId(keyId).addEventListener("change", refresh);
  refresh();
}

startChat();
follow({
  path: "v1/models",
  keyId: "api-key",
  notice: byId("model-notice"),
  subject: "the models",
  // An outage leaves the user's choice as it is.
  show: (reply) => reply && showModels(reply.data.map((model) => model.id)),
});
follow({
  path: "admin/status",
  keyId: "admin-key",
  notice: byId("cluster-notice"),
  subject: "the workers",
  show: showCluster,
});
