// What a person has typed or been told outlives a reload, and leaving the page. It belongs to one
// browser tab, so that tabs don't overwrite each other, and a key ends with its tab.

const STORAGE_KEY = `remask:${location.pathname}`;
const IMAGE_LIFE_MS = 7 * 24 * 3600 * 1000;

const readers = {};
let saved = {};
try {
  saved = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {};
} catch {
  // The browser forbids storage. `save` then fails too, and the person is asked before leaving.
}

/** Returns what `read` gave when the page was last left, if anything. */
export function keep(name, read) {
  readers[name] = read;
  return saved[name];
}

function save() {
  const state = Object.entries(readers).map(([name, read]) => [name, read()]);
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(Object.fromEntries(state)));
    return true;
  } catch {
    return false;
  }
}

addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save);
addEventListener("beforeunload", (event) => save() || event.preventDefault());

// Images are too large for that storage. They go by the time at which they were attached.
const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
const database = (async () => {
  const request = indexedDB.open("remask");
  request.onupgradeneeded = () => request.result.createObjectStore("images");
  return settled(request);
})();
const withImages = (use) =>
  database
    .then((opened) => settled(use(opened.transaction("images", "readwrite").objectStore("images"))))
    .catch(() => undefined);
const urls = new Map();

withImages((store) => store.delete(IDBKeyRange.upperBound(Date.now() - IMAGE_LIFE_MS)));

/** Takes a data URL, and returns its id. */
export async function storeImage(url) {
  const id = Date.now() + Math.random();
  urls.set(id, url);
  await withImages((store) => store.put(url, id));
  return id;
}

export async function loadImage(id) {
  if (!urls.has(id)) urls.set(id, await withImages((store) => store.get(id)));
  return urls.get(id);
}
