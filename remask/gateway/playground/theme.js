const KEY = "remask-theme";
const system = matchMedia("(prefers-color-scheme: dark)");
const button = document.getElementById("theme");
const { dataset } = document.documentElement;

const isDark = () => (dataset.theme ? dataset.theme === "dark" : system.matches);
const describe = () => button.setAttribute("aria-pressed", isDark());

function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null; // a browser may forbid storage, and the choice then lasts for this visit
  }
}

dataset.theme = withStorage((storage) => storage.getItem(KEY)) ?? "";
describe();
system.addEventListener("change", describe);
button.addEventListener("click", () => {
  const wantsDark = !isDark();
  // To choose what the system has is to follow it again.
  dataset.theme = wantsDark === system.matches ? "" : wantsDark ? "dark" : "light";
  withStorage((storage) => storage.setItem(KEY, dataset.theme));
  describe();
});
