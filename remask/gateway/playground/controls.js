import { listModels } from "./api.js";

const STRATEGIES = {
  self_speculation: "Verifies its draft, and remasks from the first wrong token.",
  autoregressive: "One token a pass, for comparison.",
  low_confidence: "Reveals the block's most confident masks, an equal share each step.",
  threshold: "Keeps the tokens that reach the threshold, unverified.",
  threshold_dual_cache: "As threshold, but feeds the current block alone. Approximate.",
  threshold_edit: "As threshold, and also overwrites tokens that it has already written.",
  entropy_bound: "Starts from random tokens. Each pass keeps the surest, and draws the rest again.",
  entropy: "Reveals the masks of lowest entropy, anywhere in the answer.",
};

const form = document.getElementById("controls");
const drawer = document.getElementById("drawer");
const trouble = document.getElementById("trouble");
const { model, strategy, key } = form.elements;
let models = [];
let latestLoad = 0;

export const apiKey = () => key.value.trim();

/** Says whether the controls are valid, and shows the first that isn't. */
export function checkControls() {
  if (!form.checkValidity()) openDrawer();
  return form.reportValidity();
}

/** Those that are set, by their names in the API. */
export function readControls() {
  const set = [...form.elements].filter((field) => field.name && field.value !== "");
  const read = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  return Object.fromEntries(set.map((field) => [field.name, read(field)]));
}

export function askForKey() {
  openDrawer();
  key.focus();
}

/** The server may have been down, or still starting, when the page loaded. */
export function retryModels() {
  if (!trouble.hidden) loadModels();
}

export function setUpControls() {
  model.addEventListener("change", showModel);
  strategy.addEventListener("change", showStrategy);
  key.addEventListener("change", loadModels);
  drawer.addEventListener("click", flipDrawer);
  addEventListener("resize", describeDrawer);
  describeDrawer();
  loadModels();
}

async function loadModels() {
  const load = ++latestLoad;
  const found = await listModels(apiKey()).catch((error) => error);
  if (load !== latestLoad) return;
  trouble.hidden = !(found instanceof Error);
  if (trouble.hidden) {
    models = found;
    offer(model, models.map(({ id }) => id), (id) => id.split("/").at(-1));
    showModel();
  } else {
    trouble.textContent = found.message;
    if (found.status === 401) askForKey();
  }
}

function showModel() {
  const chosen = models.find(({ id }) => id === model.value);
  const facts = [chosen.family, chosen.runtime, chosen.precision];
  document.getElementById("facts").textContent =
    `${facts.join(" · ")}, with a context of ${chosen.context_length} tokens`;
  model.title = chosen.id;
  offer(strategy, chosen.strategies);
  showStrategy();
}

function showStrategy() {
  document.getElementById("about").textContent = STRATEGIES[strategy.value] ?? "";
}

function offer(select, values, shorten = String) {
  const before = select.value;
  const areDistinct = new Set(values.map(shorten)).size === values.length;
  select.replaceChildren(...values.map((v) => new Option(areDistinct ? shorten(v) : v, v)));
  if (values.includes(before)) select.value = before;
}

const isDrawerOpen = () => getComputedStyle(form).display !== "none";
const describeDrawer = () => drawer.setAttribute("aria-expanded", isDrawerOpen());

function flipDrawer() {
  document.body.classList.toggle("drawer-flipped");
  describeDrawer();
}

function openDrawer() {
  if (!isDrawerOpen()) flipDrawer();
}
