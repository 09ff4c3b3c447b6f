const { workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = () => {
  const [command, ...args] = workspace.getConfiguration("opforge").get("server");
  client = new LanguageClient("opforge", { command, args }, { documentSelector: [{ language: "op" }] });
  return client.start();
};

exports.deactivate = () => client?.stop();
