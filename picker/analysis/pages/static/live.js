// Asks the server for this page again as the user types, and swaps in the parts that changed.
// No formula lives here. Without this script, the form's Update button does the same.
"use strict";

const form = document.querySelector("form");
let pending = new AbortController();

async function refresh() {
  pending.abort();
  pending = new AbortController();
  const { signal } = pending;
  const query = `?${new URLSearchParams(new FormData(form))}`;
  try {
    const response = await fetch(query, { signal });
    if (!response.ok) throw new Error(response.statusText);
    show(new DOMParser().parseFromString(await response.text(), "text/html"));
  } catch {
    if (!signal.aborted) setStale(true);
    return;
  }
  setStale(false);
  sessionStorage.setItem(location.pathname, query);
  history.replaceState(null, "", query);
}

function show(page) {
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    // Leaving equal parts alone keeps a screen reader from repeating them.
    if (!part.isEqualNode(fresh)) part.replaceChildren(...fresh.childNodes);
  }
  for (const input of form.querySelectorAll("input")) {
    const fresh = page.getElementById(input.id);
    input.placeholder = fresh.placeholder;
    input.ariaInvalid = fresh.ariaInvalid;
  }
  document.querySelector(".presets [aria-current]")?.removeAttribute("aria-current");
}

function setStale(stale) {
  document.getElementById("offline").hidden = !stale;
  document.body.classList.toggle("stale", stale);
}

if (form) {
  sessionStorage.setItem(location.pathname, location.search);
  form.addEventListener("input", refresh);
  form.addEventListener("submit", (event) => {
    if (event.submitter?.name === "download") return;
    event.preventDefault();
    refresh();
  });
}

// Each tab comes back as it was left.
for (const link of document.querySelectorAll("nav a:not([aria-current])")) {
  link.search = sessionStorage.getItem(link.pathname) ?? "";
}
