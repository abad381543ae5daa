// Asks for /stats once a second while the page is in view, and for the API key if the server wants one.

import { Refusal, forgetKey, getStats, hasKey, setKey } from "./api.js";
import { offerThinking, startChat } from "./chat.js";
import { showStats } from "./dashboard.js";
import { byId, fill } from "./dom.js";

const REFRESH_MILLISECONDS = 1000;

function showLogin(shown) {
  byId("login").hidden = !shown;
  document.querySelector("main").hidden = shown;
}

function showConnection(text, failed) {
  fill(byId("connection"), text);
  byId("connection").classList.toggle("failed", failed);
  byId("dashboard").classList.toggle("stale", failed);
}

function askForKey() {
  fill(byId("login-note"), hasKey() ? "The server refused that key." : "It is kept until this tab is closed.");
  forgetKey();
  showConnection("", false);
  showLogin(true);
  byId("key").focus();
}

async function refresh() {
  try {
    const stats = await getStats();
    showLogin(false);
    showConnection(`version ${stats.version}`, false);
    showStats(stats);
    offerThinking(stats.model.thinks);
  } catch (error) {
    if (error.status === 401) return askForKey();
    showConnection(error instanceof Refusal ? `Unavailable (${error.status})` : "No connection", true);
  }
  setTimeout(refreshOnceVisible, REFRESH_MILLISECONDS);
}

function refreshOnceVisible() {
  if (document.hidden) document.addEventListener("visibilitychange", refreshOnceVisible, { once: true });
  else refresh();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  byId("login").hidden = true;
  refresh();
});

startChat();
refresh();
