// Asks the server for this page again as the user types and as the log grows, and swaps in the
// parts that changed. No formula lives here. Without this script, the form's Update button and the
// browser's reload do the same.
"use strict";

const FOLLOW_MS = 2000;
const form = document.querySelector("form");
let pending = null;

async function refresh({ following = false } = {}) {
  pending?.abort();
  const request = (pending = new AbortController());
  const query = `?${form ? new URLSearchParams(new FormData(form)) : ""}`;
  const headers = following ? { "X-Following": "1" } : {};
  try {
    // `keepalive` lets the last keystroke reach the server, though the user moves on at once.
    const response = await fetch(query, { signal: request.signal, headers, keepalive: true });
    if (!response.ok) throw new Error(response.statusText);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    // The log has brought another model, or its first request, and with it other fields.
    if (shapeOf(page) !== shapeOf(document)) return location.replace(query);
    show(page);
  } catch {
    if (!request.signal.aborted) setStale(true);
    return;
  } finally {
    if (pending === request) pending = null;
  }
  setStale(false);
  if (following) return;
  sessionStorage.setItem(location.pathname, query);
  history.replaceState(null, "", query);
  document.querySelector(".presets [aria-current]")?.removeAttribute("aria-current");
}

function show(page) {
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    // Leaving equal parts alone keeps a screen reader from repeating them.
    if (!part.isEqualNode(fresh)) part.replaceChildren(...fresh.childNodes);
  }
  for (const input of document.querySelectorAll("input")) {
    const fresh = page.getElementById(input.id);
    input.placeholder = fresh.placeholder;
    input.ariaInvalid = fresh.ariaInvalid;
  }
}

function shapeOf(page) {
  const parts = page.querySelectorAll("[data-live], .presets a, option");
  return Array.from(parts, (part) => part.id || part.textContent).join();
}

function setStale(stale) {
  document.getElementById("offline").hidden = !stale;
  document.body.classList.toggle("stale", stale);
}

if (form) {
  sessionStorage.setItem(location.pathname, location.search);
  form.addEventListener("input", () => refresh());
  form.addEventListener("submit", (event) => {
    if (event.submitter?.name === "download") return;
    event.preventDefault();
    refresh();
  });
}

// A tab that nobody can see asks for nothing, so the server does no work for it.
if ("followsLog" in document.body.dataset) {
  setInterval(() => pending || document.hidden || refresh({ following: true }), FOLLOW_MS);
}

// Each tab comes back as it was left. With a log, the server remembers the first for all pages.
for (const link of document.querySelectorAll("nav a:not([aria-current])")) {
  if (link.pathname === "/" && "followsLog" in document.body.dataset) continue;
  link.search = sessionStorage.getItem(link.pathname) ?? "";
}
