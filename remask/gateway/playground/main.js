import { setUpChat } from "./chat.js";
import { setUpControls } from "./controls.js";
import { setUpDrawer } from "./drawer.js";
import { setUpInfill } from "./infill.js";
import { setUpJson } from "./json.js";
import { setUpTabs } from "./tabs.js";

setUpTabs(document.querySelector("[role=tablist]"));
setUpChat(document.getElementById("chat"));
setUpInfill(document.getElementById("infill"));
setUpJson(document.getElementById("json"));
setUpDrawer();
setUpControls();
