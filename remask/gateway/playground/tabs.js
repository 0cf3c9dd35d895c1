import { uncoverPage } from "./drawer.js";

/** The address's fragment names the open tab, so that it can be linked to. */
export function setUpTabs(list) {
  const tabs = [...list.children];
  const nameOf = (tab) => tab.getAttribute("aria-controls");

  function show() {
    const open = tabs.find((tab) => `#${nameOf(tab)}` === location.hash) ?? tabs[0];
    for (const tab of tabs) {
      tab.setAttribute("aria-selected", tab === open);
      tab.tabIndex = tab === open ? 0 : -1;
      document.getElementById(nameOf(tab)).hidden = tab !== open;
    }
    uncoverPage();
    dispatchEvent(new Event("tabchange"));
  }

  function choose(tab) {
    history.replaceState(null, "", `#${nameOf(tab)}`);
    show();
    tab.focus();
  }

  for (const [index, tab] of tabs.entries()) {
    const moves = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 };
    tab.addEventListener("click", () => choose(tab));
    tab.addEventListener("keydown", ({ key }) => {
      if (key in moves) choose(tabs.at(moves[key] % tabs.length));
    });
  }
  addEventListener("hashchange", show);
  show();
}
