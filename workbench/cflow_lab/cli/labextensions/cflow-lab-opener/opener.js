// A JupyterLab extension that only the cflow-lab command loads. It runs the first notebook's first
// cell, once for each kernel, and only while that cell holds exactly the code that we ship.
(() => {
  const NAME = "cflow-lab-opener";
  const NOTEBOOK = "00_workbench.ipynb";
  const CODE = 'import cflow_lab\n\ncflow_lab.Workbench(scenario="memory wall")  # Shift+Enter runs this cell.';

  async function start(app, panel) {
    await Promise.all([panel.context.ready, panel.sessionContext.ready]);
    const kernel = panel.sessionContext.session?.kernel;
    if (!kernel || localStorage.getItem(NAME) === kernel.id) return; // a reload keeps its workbench
    await kernel.info;
    const notebook = panel.content;
    const cell = notebook.widgets[0]?.model;
    if (app.shell.currentWidget !== panel || cell?.sharedModel.getSource() !== CODE) return;
    localStorage.setItem(NAME, kernel.id);
    notebook.deselectAll();
    notebook.activeCellIndex = 0;
    await app.commands.execute("notebook:run-cell");
  }

  function activate(app) {
    app.shell.currentChanged.connect(function opened(_, { newValue: panel }) {
      if (panel?.context?.path !== NOTEBOOK || !panel.sessionContext) return;
      app.shell.currentChanged.disconnect(opened);
      start(app, panel);
    });
  }

  // JupyterLab expects a module federation container, which a bundler would otherwise write.
  const plugin = { id: `${NAME}:plugin`, autoStart: true, activate };
  (window._JUPYTERLAB ??= {})[NAME] = { init() {}, get: async () => () => plugin };
})();
