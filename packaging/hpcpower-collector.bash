_hpcpower_collector() {
    local words="run probe config scripts restore-caps --config --node --json --version --help"
    case $3 in
    --config) compopt -o default ;;
    --node) ;;
    *) mapfile -t COMPREPLY < <(compgen -W "$words" -- "$2") ;;
    esac
}
complete -F _hpcpower_collector hpcpower-collector
